/* Points one of the library's own imports at another function, so that nothing else in the process is affected. */
static void redirect(const char *name, void *function)
{
    uintptr_t tag[DT_NUM] = {0};
    for (Elf64_Dyn *entry = library_map->l_ld; entry->d_tag; entry++)
        if (entry->d_tag < DT_NUM)
            tag[entry->d_tag] = entry->d_un.d_val;
    for (int table = 0; table < 2; table++) {
        Elf64_Rela *first = (Elf64_Rela *)tag[table ? DT_JMPREL : DT_RELA];
        for (Elf64_Rela *import = first; import < first + tag[table ? DT_PLTRELSZ : DT_RELASZ] / sizeof *first; import++) {
            Elf64_Sym *symbol = (Elf64_Sym *)tag[DT_SYMTAB] + ELF64_R_SYM(import->r_info);
            void **slot = (void **)(library_map->l_addr + import->r_offset);
            if (symbol->st_shndx == SHN_UNDEF && !strcmp((char *)tag[DT_STRTAB] + symbol->st_name, name)
                && !mprotect((void *)((uintptr_t)slot & -4096), 4096, PROT_READ | PROT_WRITE))
                *slot = function;
        }
    }
}
