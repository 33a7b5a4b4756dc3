"""From messages to the text of a prompt: Jinja templates and the named formats."""
