preheat_add_folders(preheat .)
