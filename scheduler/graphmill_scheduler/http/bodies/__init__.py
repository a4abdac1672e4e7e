"""Reading the bodies of requests and writing those of replies, in MessagePack or in JSON."""
