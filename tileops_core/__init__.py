"""The backend-neutral machinery behind `tileops`. Nothing here is public."""
