"""What certified and compressed networks share: the model, its weights, and guards on its start."""
