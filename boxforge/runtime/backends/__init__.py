"""The ways to run a model. `choice` has the table of them."""
