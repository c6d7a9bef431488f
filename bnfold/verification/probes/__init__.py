"""Makes the inputs that a change is tested on, besides the model's own values: synthetic, boundary and resized ones."""
