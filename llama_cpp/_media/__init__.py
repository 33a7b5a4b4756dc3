"""Reading and decoding the pictures, sound and video of a request."""
