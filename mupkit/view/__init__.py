"""What pages, pictures and notebook tables have in common. Knows nothing of what they show."""
