"""What all dialects share. A dialect turns a body into a request, and updates into a reply."""
