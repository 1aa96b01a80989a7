"""What a plan tells its reader: why the winner won, what to look out for, and how to make it fit."""
