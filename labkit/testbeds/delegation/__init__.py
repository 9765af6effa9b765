"""POrchestra's toy world, its scripted expert, and the demonstrations that the expert gives."""
