"""The family's TileLang programs."""
