"""From lists, tables and folders to rows."""
