"""From the media parts of messages to the bitmaps of a prompt."""
