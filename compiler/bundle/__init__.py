"""From generated code to the files that a user gets: link, build and describe."""
