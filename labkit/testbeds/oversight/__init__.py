"""What a tiny learner needs under ANCHOR: a warm start, and a reviewer by rule."""
