"""API keys, and the limits that keep each tenant from crowding out the others."""
