"""What earlier releases stored, in the terms of today's scripts."""
