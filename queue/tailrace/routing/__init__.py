"""Shards, aliases and tenants' weights. A plain queue needs none of this."""
