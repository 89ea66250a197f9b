"""Small immutable values with an associative `merge`, and the statistics built on them."""
