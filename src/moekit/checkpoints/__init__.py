"""Reading and writing published checkpoints, and putting their layers into whole models."""
