"""Tool calls and thoughts: the grammar that a reply must follow, and the parser that reads it."""
