"""What a user's extension is written against. It loads without torch; the packages above give it its meaning."""
