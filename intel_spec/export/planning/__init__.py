"""What can be decided and refused before the slow work of an export."""
