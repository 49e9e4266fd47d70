"""`ftrain verify`: a layout's steps beside one eager fp32 process's, or beside saved ones, tensor by tensor."""
