"""The values that pass between the service, its clients and the bot."""
