"""Where compiled code is kept, and whether a frame is compiled at all."""
