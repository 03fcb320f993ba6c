"""Users' CSV and xlsx tables: reading, writing, and the interpretation of column names and cells."""
