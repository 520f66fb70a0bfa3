"""The REST routes. `docs/api.md` is their manual."""
