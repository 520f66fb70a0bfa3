"""The REST routes. `docs/reference/rest-api.md` is their manual."""
