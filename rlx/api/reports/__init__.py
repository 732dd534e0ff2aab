"""What `explain`, `profile` and `arena_plan` show, as text and as a page."""
