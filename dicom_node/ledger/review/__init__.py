"""The labels that reviewers give, and the pseudonyms under which they are exported."""
