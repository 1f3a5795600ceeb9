"""The stages that a supervised run adds before and after the training loop."""
