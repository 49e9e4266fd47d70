"""`ftrain verify`: compares a layout's steps, tensor by tensor, with one eager fp32 process's or with saved ones."""
