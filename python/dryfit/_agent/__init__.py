"""What runs inside the Python processes of a user's command. src/launch starts and watches them."""
