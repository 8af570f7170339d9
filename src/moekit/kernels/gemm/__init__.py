"""The grouped GEMMs that multiply routes by their experts."""
