"""A graph made ready for one device, and the faster tiers that may take over from eager."""
