"""What a tiny Director needs: a warm start, and cards that no model has to write."""
