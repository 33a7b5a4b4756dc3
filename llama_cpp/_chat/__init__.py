"""From chat messages to the plan of a turn: its prompt, its grammar and its parser."""
