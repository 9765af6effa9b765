"""The capstone's two worlds: a control in which every method has work to do, and a user's own tasks."""
