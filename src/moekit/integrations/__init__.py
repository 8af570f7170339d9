"""moekit's experts inside other libraries. Each host is imported only when it is used."""
