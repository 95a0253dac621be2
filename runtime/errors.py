class SpeccError(Exception):
    """Something that the user can put right. The message names the cause and the remedy."""
