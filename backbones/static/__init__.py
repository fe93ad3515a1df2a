"""One vector per word, whatever its context: word2vec, GloVe and fastText."""
