"""Small tools for text and schemas that the front and the workers share."""
