"""Adapters over DeepEP, which is optional and imported when one of them is first used."""
