"""What generated code calls while it runs. Nothing here knows about graphs or the loop IR."""
