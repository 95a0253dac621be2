"""`specc tune`: collective boost-tuning of drafters on the target's own answers."""
