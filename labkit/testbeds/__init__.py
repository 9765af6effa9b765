"""The lab's own apparatus, by paper: toy worlds, scripted experts, demonstrations and baselines."""
