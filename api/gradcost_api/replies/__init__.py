"""Write the replies: listings, pages and refusals."""
