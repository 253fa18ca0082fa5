"""What runs inside the Python processes of a user's command. src/command starts and watches them."""
