"""The check of the position bias and of the click lift, on logs whose truth is known."""
