"""From chat messages to a prompt, and from a completion to a chat reply."""
