"""Model bundles and families: their format, their protocols, and how they are fetched, imported and verified."""
