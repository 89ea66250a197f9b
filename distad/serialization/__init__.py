"""The codec, the file container, the schemas of stored types, and format migrations."""
