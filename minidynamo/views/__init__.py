"""Views of the record of events. Only the API imports them."""
